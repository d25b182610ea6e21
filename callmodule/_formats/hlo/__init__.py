"""HLO as text and as a proto."""

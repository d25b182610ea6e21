"""Which executable runs a call: padding it to a bucket, and merging it with others."""

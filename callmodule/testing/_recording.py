"""What the pytest command line asked of recorded results: "record", "update", or nothing."""

mode = ""

"""Forward passes, written once against the plan. Nothing here knows a back end or a file format."""

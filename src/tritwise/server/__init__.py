"""OpenAI's HTTP interface on the batching engine. `app.create_app` makes it, and `host` runs it."""

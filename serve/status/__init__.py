"""The page at `/`: a chat beside the server's status. `static/` holds the files that the browser runs."""

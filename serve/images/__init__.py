"""Takes a request's images from their base64 or URL to the pixels that the vision encoder reads."""

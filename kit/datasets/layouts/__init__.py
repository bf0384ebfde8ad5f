"""One reader a layout. Each returns `None` for data that is not in its layout."""

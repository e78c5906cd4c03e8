"""What a model sees of an image: its file, stores and other containers of region features."""

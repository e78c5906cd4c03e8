"""What a model sees of an image: pictures, stores and other containers of region features."""

"""From raw observations to network inputs, in NumPy: flattening, images, masks and statistics."""

"""Answer classifiers: building, feeding, training and asking them."""

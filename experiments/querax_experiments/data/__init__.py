"""Images, labels and class names, as users keep them."""

"""Model families, a file each, and the classes that they share."""

"""What a model is made of: parts, their declared parameters, and data ready for them."""

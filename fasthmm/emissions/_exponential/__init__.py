"""What the families of counts, sizes and angles share."""

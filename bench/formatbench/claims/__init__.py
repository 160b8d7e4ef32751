"""Small experiments that test common claims about TFRecord and other formats."""

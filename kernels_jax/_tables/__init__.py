"""Tables of text, categories, dates and missing values, as the numbers that a kernel takes."""

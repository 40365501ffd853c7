"""Running a transformers language model on text, a layer at a time. `opening` loads without torch."""

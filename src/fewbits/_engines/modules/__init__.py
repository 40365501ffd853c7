"""Running any torch model with hooks on its modules. Imported only when a caller passes a model."""

"""Writing: what each runtime can hold, and the files of an export."""

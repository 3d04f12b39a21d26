"""Language models in Hugging Face's format: their files, their chat format, and one decoder for them all."""

"""One reader per label format. Readers return `RawAnnotations` and do not open images."""

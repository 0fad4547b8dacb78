"""Reports: self-contained HTML pages, CSV and JSON tables, and the model card."""

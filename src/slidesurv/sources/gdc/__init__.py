"""TCGA slides and outcomes from the Genomic Data Commons (GDC)."""

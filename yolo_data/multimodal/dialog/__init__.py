"""Visual dialog: VisDial files, and the encoders of tokens, regions and question edges."""

"""The local page that shows a study's slides under their maps."""

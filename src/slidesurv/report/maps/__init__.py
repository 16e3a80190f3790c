"""Pictures of what a model looked at: on one slide, and across a study."""

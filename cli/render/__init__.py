"""Results as text or JSON, and the wording that the inspector and the reports share."""

"""Label files: COCO JSON, YOLO text, masks and transcripts, each paired with its sample by name."""

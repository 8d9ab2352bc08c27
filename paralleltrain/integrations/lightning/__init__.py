"""A LightningModule, on the Builder."""

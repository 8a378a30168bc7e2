"""The custom ops behind `tritops.fused`."""

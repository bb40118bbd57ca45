"""The models under test: loading, preprocessing, and one adapter for each way of recovering."""

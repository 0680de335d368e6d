"""The default sandbox, which needs no daemon and no root."""

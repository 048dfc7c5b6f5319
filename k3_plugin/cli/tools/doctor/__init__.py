"""Says what would happen if a host started here, without starting or importing one."""

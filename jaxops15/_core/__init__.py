"""What makes a native kernel a JAX citizen. Nothing here knows any one operator."""

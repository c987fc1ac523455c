"""serrate on Ray Serve. It needs the extra `ray`."""

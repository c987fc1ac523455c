"""serrate on Ray: the Serve application, and tables that are spread over actors. It needs the extra `ray`."""

"""Everything that knows a framework, and the services that backends share."""

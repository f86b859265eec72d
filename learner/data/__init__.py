"""From a table in replay to a rank's batch on its device."""

"""The inference role: it runs the policy for actors that have neither torch nor weights."""

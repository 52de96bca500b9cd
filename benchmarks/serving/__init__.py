"""From training to serving: increments, followers, lookups and string ids."""

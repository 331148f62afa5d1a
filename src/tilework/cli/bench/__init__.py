"""`tilework bench`: times Tilework and its peers, each in a process of its own."""

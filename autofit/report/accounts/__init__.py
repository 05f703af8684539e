"""What a search, a plan or a check found, each as a document."""

"""Policy gradient learners with a softmax policy."""

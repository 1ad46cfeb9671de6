"""Running the four stages on threads, ahead of the consumer and within bounded memory."""

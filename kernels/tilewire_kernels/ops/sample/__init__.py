"""Sample: draws one token from each row of logits."""

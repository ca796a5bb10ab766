"""What a person sees of a run. It listens to the records that the other folders log; they never import it."""

"""Islands: several ranks that DDP or FSDP2 keeps in step, and that act as one worker."""

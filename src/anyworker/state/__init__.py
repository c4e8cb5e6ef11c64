"""StateWorker: its public class, its scheduler, and the replica in each worker."""

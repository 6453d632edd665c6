//! Gets a GPU ready before the first token, so that no step waits for weights or for a compiler.

use particle_kernels::gpu::SMALL_BATCH;

use super::Session;
use crate::Result;

impl Session {
    /// Goes through the forward pass with a batch of each kind, while the back end only notes the kernels it needs.
    pub(super) fn rehearse(&mut self) -> Result<()> {
        if !self.backend.rehearse(true)? {
            return Ok(());
        }
        // Without the store, nothing is read, and the expert cache learns nothing.
        let store = self.store.take();
        for tokens in [1, 2, SMALL_BATCH + 1].map(|tokens| tokens.min(self.plan.batch)) {
            self.forward(&vec![0; tokens], tokens)?;
            self.head(0..tokens.min(2), false)?;
        }
        self.store = store;
        // In a prompt, the page faults of this buffer would keep the GPU waiting.
        self.embeddings.resize(self.plan.batch * self.model.config.shape.hidden, 0.0);
        self.backend.rehearse(false)?;
        self.take_metrics();
        Ok(())
    }
}

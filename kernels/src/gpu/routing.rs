//! A router's choice, made on the GPU or on the host. The host hears of it only if it asks.

use super::arguments::{RouteArguments, after, words};
use super::buffers::RouterBuffers;
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::products::{Product, Role};
use super::state::{Fetched, Gpu, Input, Routing};
use crate::routing::Routes;
use crate::{Buffer, Isa, Matrix, Pick, Result, Router};

impl Gpu {
    /// Starts on the router's logits, and returns the address of its bias.
    fn score(&mut self, router: &Router, input: Input, buffers: RouterBuffers) -> Result<Address> {
        self.multiply(Product {
            scale: router.scale,
            ..self.linear(Role::Router, &router.linear, input, buffers.logits)?
        })?;
        self.address_of(router.bias.as_ref())
    }

    /// Starts on the picks that follow from the logits in `buffers`.
    pub(super) fn pick(&mut self, bias: Address, buffers: RouterBuffers) -> Result<()> {
        let tokens = self.batch.tokens();
        let scores = after(buffers.picks, words::<Pick>(tokens * self.shape.mixture.top_k));
        let ranking = after(scores, tokens * self.shape.mixture.experts);
        let arguments = RouteArguments { logits: buffers.logits, bias, scores, ranking, picks: buffers.picks };
        self.queue.launch(Kernel::new(Program::Route, 32), [tokens, 1, 1], arguments)
    }

    /// Waits for the routes that follow from the logits in `buffers`.
    fn choose(&mut self, routing: &mut Routing, buffers: RouterBuffers, wanted: Fetched) -> Result<()> {
        let mixture = self.shape.mixture;
        let tokens = self.batch.tokens();
        let routes = &mut routing.routes;
        if let Some(select) = self.chosen.select {
            self.queue.download(buffers.logits, tokens * mixture.experts, &mut routes.scores)?;
            let bias = routing.router.as_ref().and_then(|router| router.bias.as_ref());
            routes.choose(Isa::best(), &mixture, bias.map(Matrix::floats), select);
            routing.fetched = Fetched::Scores;
            return self.queue.upload(&routes.picks, buffers.picks);
        }
        let pick_words = words::<Pick>(tokens * mixture.top_k);
        let score_words = tokens * mixture.experts;
        self.pick(routing.bias, buffers)?;
        let len = pick_words + if wanted == Fetched::Scores { 2 * score_words } else { 0 };
        self.queue.download(buffers.picks, len, &mut self.values)?;
        let (picks, rest) = self.values.split_at(pick_words);
        let (scores, ranking) = rest.split_at(rest.len() / 2);
        bytemuck::cast_slice::<f32, Pick>(picks).clone_into(&mut routes.picks);
        scores.clone_into(&mut routes.scores);
        ranking.clone_into(&mut routes.ranking);
        routes.group(&mixture);
        routing.fetched = wanted;
        Ok(())
    }

    pub(super) fn start_routing(&mut self, router: &Router) -> Result<()> {
        self.routing.bias = self.score(router, self.input(Buffer::Normed), self.buffers.router)?;
        self.routing.router = Some(router.clone());
        self.routing.fetched = Fetched::Nothing;
        self.routing.is_overruled = self.chosen.select.is_some();
        Ok(())
    }

    /// Brings the routes to the host, and leaves the picks in the GPU's memory too.
    pub(super) fn fetch_routes(&mut self, wanted: Fetched) -> Result<()> {
        if self.routing.router.is_none() || self.routing.fetched >= wanted {
            return Ok(());
        }
        let mut routing = std::mem::take(&mut self.routing);
        let outcome = self.choose(&mut routing, self.buffers.router, wanted);
        self.routing = routing;
        outcome
    }

    pub(super) fn overrule(&mut self, experts: &[u32]) -> Result<()> {
        self.fetch_routes(Fetched::Scores)?;
        if self.routing.routes.experts() == experts {
            return Ok(());
        }
        self.routing.routes.assign(&self.shape.mixture, experts)?;
        self.routing.is_overruled = true;
        self.queue.upload(&self.routing.routes.picks, self.buffers.router.picks)
    }

    pub(super) fn early_routes(&mut self, norm: Option<&Matrix>, router: &Router) -> Result<Routes> {
        let input = match norm {
            Some(norm) => self.normalized_by(self.address(norm)?),
            None => self.input(Buffer::Normed),
        };
        let bias = self.score(router, input, self.buffers.early_router)?;
        let mut routing = Routing { router: Some(router.clone()), bias, ..Routing::default() };
        self.choose(&mut routing, self.buffers.early_router, Fetched::Picks)?;
        Ok(routing.routes)
    }
}

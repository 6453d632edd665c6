//! A router's choice, made on the GPU or on the host. The host hears of it only if it asks.

use super::arguments::{RouteArguments, after, words};
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::product::{Product, Role};
use super::state::{Early, Fetched, Form, Gpu, Input};
use crate::cpu::Helper;
use crate::routing::{Routes, Select};
use crate::{Buffer, Isa, Matrix, Pick, Result, Router};

/// Where each part of `buffers.routes` starts, in words. The picks come first, and one copy fetches as far as is needed.
pub(super) struct Places {
    scores: usize,
    ranking: usize,
    early: usize,
    pub input: usize,
}

impl Gpu {
    pub(super) fn places(&self) -> Places {
        let picks = words::<Pick>(self.batch.tokens() * self.shape.mixture.top_k);
        let scores = self.batch.tokens() * self.shape.mixture.experts;
        let early = (picks + 2 * scores).next_multiple_of(4);
        Places { scores: picks, ranking: picks + scores, early, input: (early + picks).next_multiple_of(4) }
    }

    /// Starts on the router's logits, and returns the address of its bias.
    fn score(&mut self, router: &Router, input: Input, logits: Address) -> Result<Address> {
        self.multiply(Product { scale: router.scale, ..self.linear(Role::Router, &router.linear, input, logits)? })?;
        self.address_of(router.bias.as_ref())
    }

    fn early_arguments(&self, early: &Early, routes: Address) -> RouteArguments {
        let picks = after(routes, self.places().early);
        RouteArguments { logits: self.buffers.early_logits, bias: early.bias, scores: 0, ranking: 0, picks }
    }

    fn launch_route(&mut self, first: RouteArguments, second: Option<RouteArguments>) -> Result<()> {
        let grid = [self.batch.tokens(), 1 + usize::from(second.is_some()), 1];
        self.queue.launch(Kernel::new(Program::Route, 32), grid, [first, second.unwrap_or_default()])
    }

    /// For the last router, and for one that has been started early. They write to `routes`, by [`Places`].
    pub(super) fn routers(&self, routes: Address) -> (RouteArguments, Option<RouteArguments>) {
        let places = self.places();
        let own = RouteArguments {
            logits: self.buffers.router_logits,
            bias: self.routing.bias,
            scores: after(routes, places.scores),
            ranking: after(routes, places.ranking),
            picks: routes,
        };
        (own, self.routing.early.as_ref().map(|early| self.early_arguments(early, routes)))
    }

    /// Starts on the picks of both.
    pub(super) fn pick(&mut self) -> Result<()> {
        let (own, early) = self.routers(self.buffers.routes);
        self.launch_route(own, early)
    }

    fn choose_on_host(&mut self, router: &Router, logits: Address, select: Select) -> Result<Routes> {
        let mut routes = Routes::default();
        self.queue.download(logits, self.batch.tokens() * self.shape.mixture.experts, &mut routes.scores)?;
        routes.choose(Isa::best(), &self.shape.mixture, router.bias.as_ref().map(Matrix::floats), select);
        Ok(routes)
    }

    pub(super) fn start_routing(&mut self, router: &Router) -> Result<()> {
        self.routing.bias = self.score(router, self.input(Buffer::Normed), self.buffers.router_logits)?;
        self.routing.router = Some(router.clone());
        self.routing.fetched = Fetched::Nothing;
        self.routing.is_overruled = self.chosen.select.is_some();
        self.routing.early = None;
        Ok(())
    }

    /// Brings the routes to the host, and leaves the picks in the GPU's memory too.
    pub(super) fn fetch_routes(&mut self, wanted: Fetched) -> Result<()> {
        let Some(router) = self.routing.router.as_ref().filter(|_| self.routing.fetched < wanted) else {
            return Ok(());
        };
        if let Some(select) = self.chosen.select {
            self.routing.routes = self.choose_on_host(&router.clone(), self.buffers.router_logits, select)?;
            self.routing.fetched = Fetched::Scores;
            return self.queue.upload(&self.routing.routes.picks, self.buffers.routes);
        }

        self.pick()?;
        let len = self.routes_len(wanted);
        let input = (len > self.places().input).then(|| self.input(Buffer::Normed));
        if let Some(input) = input {
            self.convert_to(after(self.buffers.routes, self.places().input), input, self.shape.hidden, Form::F32, 0)?;
        }
        self.queue.download(self.buffers.routes, len, &mut self.values)?;
        let early_picks = self.read_routes();
        if let Some(early) = self.routing.early.as_mut() {
            early.picks = early_picks;
        }
        self.help.iter_mut().for_each(|help| help.input = input);
        self.routing.fetched = wanted;
        Ok(())
    }

    /// How much of the routes the host gets.
    pub(super) fn routes_len(&self, wanted: Fetched) -> usize {
        let places = self.places();
        let tokens = self.batch.tokens();
        if wanted < Fetched::Scores {
            places.scores
        } else if self.help.is_none() || self.batch.is_prefill || tokens > Helper::TOKENS {
            places.input
        } else {
            places.input + tokens * self.shape.hidden
        }
    }

    /// Takes that from `values`. Returns the early picks, if they are there.
    pub(super) fn read_routes(&mut self) -> Option<Vec<Pick>> {
        let places = self.places();
        let part = |start: usize, len: usize| self.values.get(start..start + len);
        let scores = places.ranking - places.scores;
        let routes = &mut self.routing.routes;
        bytemuck::cast_slice(&self.values[..places.scores]).clone_into(&mut routes.picks);
        part(places.scores, scores).unwrap_or_default().clone_into(&mut routes.scores);
        part(places.ranking, scores).unwrap_or_default().clone_into(&mut routes.ranking);
        routes.group(&self.shape.mixture);
        if let Some(help) = &mut self.help {
            self.values.get(places.input..).unwrap_or_default().clone_into(&mut help.values);
        }
        part(places.early, places.scores).map(|picks| bytemuck::cast_slice(picks).to_vec())
    }

    pub(super) fn overrule(&mut self, experts: &[u32]) -> Result<()> {
        self.fetch_routes(Fetched::Scores)?;
        if self.routing.routes.experts() == experts {
            return Ok(());
        }
        self.routing.routes.assign(&self.shape.mixture, experts)?;
        self.routing.is_overruled = true;
        self.queue.upload(&self.routing.routes.picks, self.buffers.routes)
    }

    pub(super) fn start_early(&mut self, norm: Option<&Matrix>, router: &Router) -> Result<Early> {
        let input = match norm {
            Some(norm) => self.normalized_by(self.address(norm)?),
            None => self.input(Buffer::Normed),
        };
        let bias = self.score(router, input, self.buffers.early_logits)?;
        Ok(Early { weights: self.address(&router.linear.weights)?, bias, picks: None })
    }

    pub(super) fn early_picks(&mut self, norm: Option<&Matrix>, router: &Router) -> Result<Vec<Pick>> {
        let weights = self.address(&router.linear.weights)?;
        if let Some(picks) = self.routing.early.take().filter(|early| early.weights == weights).and_then(|it| it.picks)
        {
            return Ok(picks);
        }
        let early = self.start_early(norm, router)?;
        if let Some(select) = self.chosen.select {
            return Ok(self.choose_on_host(router, self.buffers.early_logits, select)?.picks);
        }
        let arguments = self.early_arguments(&early, self.buffers.routes);
        self.launch_route(arguments, None)?;
        let mut picks = Vec::new();
        self.queue.download(arguments.picks, self.batch.tokens() * self.shape.mixture.top_k, &mut picks)?;
        Ok(picks)
    }
}

//! The `HttpResponsePreReturn` service: one stream for each response, shown to the authority piece by piece.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::Metrics;
use super::caller::Caller;
use super::proto::http_response_event::Event;
use super::proto::http_response_event_result::Result as Answer;
use super::proto::http_response_pre_return_server::HttpResponsePreReturn;
use super::proto::{
    self, HttpResponseBodyMode as Mode, Nothing, http_response_body_result, http_response_preflight_result,
};
use super::service::Service;
use crate::authority::{Authority, Reason, ResponseHead, ResultWatch, Watching};
use crate::receipts::BodyMode;

#[tonic::async_trait]
impl HttpResponsePreReturn for Service {
    type EvaluateStream = BoxStream<'static, Result<proto::HttpResponseEventResult, Status>>;

    async fn evaluate(
        &self,
        mut request: Request<Streaming<proto::HttpResponseEvent>>,
    ) -> Result<Response<Self::EvaluateStream>, Status> {
        let caller = Caller::of(&mut request)?;
        let (authority, metrics) = (self.authority.clone(), self.metrics.clone());
        let mut session = Session { authority, metrics, caller, stage: Stage::Head };
        let answers = request.into_inner().filter_map(move |message| {
            let answer = message.and_then(|message| session.answer(message.event)).transpose();
            std::future::ready(
                answer.map(|it| it.map(|answer| proto::HttpResponseEventResult { result: Some(answer) })),
            )
        });
        Ok(Response::new(answers.boxed()))
    }
}

struct Session {
    authority: Arc<Authority>,
    metrics: Arc<Metrics>,
    caller: Caller,
    stage: Stage,
}

enum Stage {
    Head,
    Body(Box<ResultWatch>),
    /// The result has passed, or was blocked for this reason.
    Done(Option<Reason>),
}

impl Session {
    fn answer(&mut self, event: Option<Event>) -> Result<Option<Answer>, Status> {
        Ok(match (event, &self.stage) {
            (Some(Event::Preflight(head)), Stage::Head) => Some(Answer::PreflightResult(self.head(head)?)),
            (Some(Event::Body(piece)), Stage::Body(_) | Stage::Done(_)) => {
                Some(Answer::BodyResult(self.body(piece)))
            }
            (Some(Event::Trailers(_)), Stage::Body(_) | Stage::Done(_)) => {
                Some(Answer::TrailersResult(Nothing {}))
            }
            (Some(Event::SessionEnd(_)), _) => {
                self.end();
                None
            }
            _ => return Err(Status::invalid_argument("a response has one preflight, and then its body")),
        })
    }

    fn head(
        &mut self,
        head: proto::HttpResponsePreflight,
    ) -> Result<proto::HttpResponsePreflightResult, Status> {
        use http_response_preflight_result::Action;
        let context = head.context.clone().unwrap_or_default();
        self.caller.speaks_for(&context)?;
        let values = |name| {
            head.headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value.trim())
        };
        let content_length = match values("content-length").collect::<Vec<_>>()[..] {
            [length] => length.parse().ok(),
            _ => None,
        };
        // A body that is held whole can still be answered with a 403. One of unknown length may never end.
        let permits = |mode| head.permitted_body_modes().any(|permitted| permitted == mode);
        let (mode, body_mode) = match content_length {
            Some(_) if permits(Mode::WholeBodyBytes) => (BodyMode::WholeBody, Mode::WholeBodyBytes),
            _ if permits(Mode::StreamBytes) => (BodyMode::Stream, Mode::StreamBytes),
            _ => (BodyMode::Headers, Mode::HeadersOnly),
        };
        let watching = self.authority.watch_result(ResponseHead {
            sandbox_id: &context.sandbox_id,
            request_id: &context.request_id,
            request_method: head.target.as_ref().map_or("POST", |target| &target.method),
            status: head.status_code,
            content_length,
            compressed: values("content-encoding").any(|coding| !coding.eq_ignore_ascii_case("identity")),
            mode,
        });
        let action;
        (action, self.stage) = match watching {
            Watching::Body(watch) => (
                Action::Inspect(proto::HttpResponsePreflightInspect { body_mode: body_mode.into() }),
                Stage::Body(watch),
            ),
            Watching::Skip => {
                self.metrics.responded(None);
                (Action::Skip(Nothing {}), Stage::Done(None))
            }
            Watching::Blocked(ending) => {
                self.metrics.responded(Some(ending));
                (Action::BlockDelivery(Nothing {}), Stage::Done(ending.reason))
            }
        };
        Ok(proto::HttpResponsePreflightResult {
            action: Some(action),
            reason_code: self.blocked().unwrap_or_default(),
        })
    }

    fn body(&mut self, piece: proto::HttpResponseBodyUnit) -> proto::HttpResponseBodyResult {
        use http_response_body_result::Action;
        if let Stage::Body(watch) = &mut self.stage
            && let Some(ending) = watch.feed(piece.data(), piece.end_of_stream)
        {
            self.metrics.responded(Some(ending));
            self.stage = Stage::Done(ending.reason);
        }
        let blocked = self.blocked();
        let action = if blocked.is_some() {
            Action::BlockDelivery(Nothing {})
        } else {
            Action::PassThrough(Nothing {})
        };
        proto::HttpResponseBodyResult {
            sequence: piece.sequence,
            action: Some(action),
            reason_code: blocked.unwrap_or_default(),
        }
    }

    fn blocked(&self) -> Option<String> {
        match self.stage {
            Stage::Done(reason) => reason.map(|reason| reason.to_string()),
            Stage::Head | Stage::Body(_) => None,
        }
    }

    fn end(&mut self) {
        if let Stage::Body(watch) = &mut self.stage {
            self.metrics.responded(Some(watch.cut_short()));
            self.stage = Stage::Done(None);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

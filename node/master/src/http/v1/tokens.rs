//! Routes for join tokens, bearer tokens and the console's sessions. A token's secret is made here, and
//! only its hash goes to the core.

use axum::Extension;
use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use covey_api::{Bearer, BearerRequest, Token, TokenRequest};
use covey_master_core::request::{
    CloseSession, CreateBearer, CreateJoinToken, CreateLogin, OpenSession,
};
use covey_master_core::{ApiError, IssuedToken, rfc3339};
use covey_pki::JoinToken;
use data_encoding::BASE64URL_NOPAD;

use crate::credentials::load_authority;
use crate::http::auth::bearer_token;
use crate::http::context::{Answer, Authenticated, Shared};
use crate::http::error::HttpError;
use crate::http::json_body::JsonBody;
use crate::http::openapi::HandlerInput;
use crate::http::responses::Created;

const BEARER_PREFIX: &str = "coveyapi1_";

/// The hash of the request's own bearer token.
pub(crate) struct ShownToken(blake3::Hash);

struct NewBearer(String);

pub(crate) async fn create_join_token(
    context: Shared,
    Extension(caller): Authenticated,
    JsonBody(request): JsonBody<TokenRequest>,
) -> Result<Created<Token>, HttpError> {
    let authority = load_authority(&context.store.cluster_meta()?.authority)?;
    let token = JoinToken::generate(&authority.certificate());
    let issued = context
        .leader
        .ask(CreateJoinToken { caller, request, token: blake3::hash(token.secret()) })
        .await?;
    Ok(Created(Token {
        token: token.to_string(),
        uses: issued.uses,
        expires: rfc3339(issued.expires_at),
    }))
}

pub(crate) async fn create_bearer(
    context: Shared,
    Extension(caller): Authenticated,
    Path(user): Path<String>,
    JsonBody(request): JsonBody<BearerRequest>,
) -> Result<Created<Bearer>, HttpError> {
    let bearer = NewBearer::generate();
    let issued =
        context.leader.ask(CreateBearer { caller, user, request, token: bearer.hash() }).await?;
    Ok(bearer.reveal(issued))
}

pub(crate) async fn create_login(
    context: Shared,
    Extension(caller): Authenticated,
) -> Result<Created<Bearer>, HttpError> {
    let bearer = NewBearer::generate();
    let issued = context.leader.ask(CreateLogin { caller, token: bearer.hash() }).await?;
    Ok(bearer.reveal(issued))
}

pub(crate) async fn open_session(
    context: Shared,
    Extension(caller): Authenticated,
    ShownToken(login): ShownToken,
) -> Result<Created<Bearer>, HttpError> {
    let bearer = NewBearer::generate();
    let issued = context.leader.ask(OpenSession { caller, login, token: bearer.hash() }).await?;
    Ok(bearer.reveal(issued))
}

pub(crate) async fn close_session(context: Shared, ShownToken(session): ShownToken) -> Answer<()> {
    context.answer(CloseSession { session }).await
}

impl NewBearer {
    fn generate() -> Self {
        Self(BEARER_PREFIX.to_owned() + &BASE64URL_NOPAD.encode(&covey_base::random::<24>()))
    }

    fn hash(&self) -> blake3::Hash {
        blake3::hash(self.0.as_bytes())
    }

    fn reveal(self, issued: IssuedToken) -> Created<Bearer> {
        Created(Bearer { token: self.0, user: issued.user, expires: rfc3339(issued.expires_at) })
    }
}

impl<S: Sync> FromRequestParts<S> for ShownToken {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, HttpError> {
        let hash = bearer_token(parts)
            .ok_or_else(|| ApiError::forbidden("this is no session of the console"))?;
        Ok(Self(hash))
    }
}

impl HandlerInput for ShownToken {}

//! One read for all who ask at about the same time.

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::api::ApiError;

/// Each caller gets the result of a read that began after it asked, so it is as fresh as its own
/// would be.
pub struct SharedRead<T>(Mutex<Option<(Instant, T)>>);

impl<T> Default for SharedRead<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> SharedRead<T> {
    pub async fn get(
        &self,
        read: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(result.clone());
        }
        let began = Instant::now();
        let result = read.await?;
        *last = Some((began, result.clone()));
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn those_who_ask_during_a_read_share_the_next_one() {
        let (shared, reads) = (SharedRead::default(), Cell::new(0));
        let read = || async {
            reads.set(reads.get() + 1);
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(reads.get())
        };

        let results = join_all((0..4).map(|_| shared.get(read()))).await;

        assert_eq!(results.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [1, 2, 2, 2]);
        assert_eq!(shared.get(read()).await.unwrap(), 3);
    }
}

//! Untyped bytes, `safetensors`, `ndarray`, and awaiting a stream.

use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::Thread;

use mosaic::prelude::*;
use mosaic::{DType, Status};
use ndarray::{Array2, Array3, ArrayD, array, s};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

fn stream() -> Stream {
    Device::from_env().unwrap().stream().unwrap()
}

#[track_caller]
fn assert_refused<T>(result: mosaic::runtime::Result<T>, part: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(part), "{message}");
}

/// The future's result, and how often it was pending.
pub fn block_on<F: Future>(future: F) -> (F::Output, usize) {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (std::pin::pin!(future), Arc::new(Unpark(std::thread::current())).into());
    for polls in 0.. {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return (output, polls),
            Poll::Pending => std::thread::park(),
        }
    }
    unreachable!()
}

#[test]
fn bytes_of_a_type_that_is_known_at_run_time() {
    let (stream, bytes) = (stream(), [9u8, 1, 0, 2, 0, 3, 0, 4, 0]);
    let mut buffer = stream.upload_raw(DType::U16, &[2, 2], &bytes[1..]).unwrap();
    assert_eq!((buffer.dtype(), buffer.shape()), (DType::U16, &[2, 2][..]));
    assert_eq!(stream.download_raw(buffer.raw()).unwrap(), bytes[1..]);
    assert_refused(stream.write_raw(buffer.raw(), &bytes[1..]), "writable");
    assert_refused(stream.write_raw(buffer.raw_mut(), &bytes), "9 bytes are not those of u16[2, 2]");
    let mut typed = buffer.into_typed::<u16, 2>().unwrap();
    stream.write_raw(typed.view_mut().transpose().raw(), &bytes[1..]).unwrap();
    assert_eq!(stream.download(&typed).unwrap(), [1, 3, 2, 4]);

    assert_refused(stream.upload_raw(DType::F32, &[usize::MAX, 2], &[]), "0 bytes");
    assert_refused(stream.upload_raw(DType::Bool, &[3], &bytes[1..4]), "byte 2 is 2");
    let scalar = || stream.upload_raw(DType::F32, &[], &2.5f32.to_le_bytes()).unwrap();
    assert_eq!(stream.download(&scalar().into_typed::<f32, 0>().unwrap()).unwrap(), [2.5]);
    assert_refused(scalar().into_typed::<u32, 0>(), "f32[] is not u32 with 0 axes");
    assert_eq!(stream.upload_raw(DType::F64, &[3, 0], &[]).unwrap().into_typed::<f64, 2>().unwrap().shape(), [3, 0]);
}

#[test]
fn a_view_is_reinterpreted_only_as_whole_elements() {
    let stream = stream();
    let bytes = stream.upload(&Vec::from_iter(0u8..12)).unwrap().reshape([2, 6]).unwrap();
    let pairs = bytes.view().slice(1, 2..).unwrap().reverse(0).unwrap().reinterpret::<u16>().unwrap();
    assert_eq!(stream.download(&pairs).unwrap(), [0x0908, 0x0b0a, 0x0302, 0x0504]);
    assert_eq!(stream.download(&pairs.reinterpret::<i8>().unwrap()).unwrap(), [8, 9, 10, 11, 2, 3, 4, 5]);
    assert_eq!(pairs.transpose().reinterpret::<f16>().unwrap().strides(), [1, -3]);
    for view in [bytes.view().slice(1, 1..5), bytes.view().slice(1, ..3), bytes.view().step_by(1, 3)] {
        assert_refused(view.unwrap().reinterpret::<u16>(), "not whole elements of u16");
    }
    assert_refused(bytes.view().slice(1, ..4).unwrap().reinterpret::<u32>(), "not whole elements");
}

#[test]
fn safetensors_go_to_the_device_and_back() {
    let stream = stream();
    let matrix = stream.upload(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(bf16::from_f32)).unwrap().reshape([2, 3]).unwrap();
    let saved = stream.download_safetensor(matrix.view().transpose().raw()).unwrap();
    let file = safetensors::serialize([("w", saved)], None).unwrap();
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor("w").unwrap();
    let loaded = stream.upload_safetensor(&tensor).unwrap().into_typed::<bf16, 2>().unwrap();
    assert_eq!(loaded.shape(), [3, 2]);
    assert_eq!(stream.download(&loaded).unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0].map(bf16::from_f32));

    let mut again = stream.zeros::<bf16, 2>([2, 3]).unwrap();
    assert_refused(stream.write_safetensor(again.view_mut().raw(), &tensor), "is bf16[3, 2], and must be bf16[2, 3]");
    stream.write_safetensor(again.view_mut().transpose().raw(), &tensor).unwrap();
    assert_eq!(stream.download(&again).unwrap(), stream.download(&matrix).unwrap());
    assert_refused(stream.upload_safetensor(&TensorView::new(Dtype::F4, vec![2], &[0]).unwrap()), "F4");
}

#[test]
fn arrays_of_any_strides_go_to_the_device_and_back() {
    let (stream, array) = (stream(), array![[1, 2, 3], [4, 5, 6]]);
    for view in [array.view(), array.t(), array.slice(s![..;-1, ..;2]), array.slice(s![.., ..0])] {
        let buffer: Buffer<i32, 2> = stream.upload_array(&view).unwrap();
        let (same, transposed): (Array2<_>, ArrayD<_>) =
            (stream.download_array(&buffer).unwrap(), stream.download_array(&buffer.view().transpose()).unwrap());
        assert_eq!((same.view(), transposed.view()), (view, view.t().into_dyn()));
        assert_refused(stream.download_array(&buffer).map(|_: Array3<_>| ()), "cannot have the shape");
    }
    assert_refused(stream.upload_array::<_, 3>(&array), "[2, 3] does not have 3 axes");
}

#[kernel]
fn set(at: usize, x: &mut Tensor<u32, 1>) {
    x[at] = 7;
}

#[test]
fn awaiting_a_stream_reports_a_failed_check_once() {
    let stream = stream();
    let (set, mut x) = (Engine::new(stream.device()).load(set).unwrap(), stream.zeros([1]).unwrap());
    set.launch(&stream, Grid::new(1, 1), (0usize, &mut x)).unwrap();
    let finished = stream.finished();
    std::thread::spawn(|| block_on(finished).0).join().unwrap().unwrap();
    // With no event between them, only the await orders the two streams.
    assert_eq!(stream.device().stream().unwrap().download(&x).unwrap(), [7]);

    set.launch(&stream, Grid::new(1, 1), (1usize, &mut x)).unwrap();
    drop(stream.finished());
    assert_eq!(block_on(stream.finished()).0.unwrap_err().status(), Status::CHECK_FAILED);
    block_on(stream.finished()).0.unwrap();
    assert_refused(stream.capture(|| block_on(stream.finished()).0), "`finished` cannot be recorded");
}
